<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v13.dtd">
<nvidia_smi_log>
  <timestamp>Tue Mar  3 09:15:00 2026</timestamp>
  <driver_version>580.10.01</driver_version>
  <cuda_version>13.0</cuda_version>
  <attached_gpus>2</attached_gpus>
  <gpu id="00000000:3B:00.0">
    <product_name>Sample H1</product_name>
    <product_architecture>Hopper</product_architecture>
    <display_mode>Requested functionality has been deprecated</display_mode>
    <mig_mode><current_mig>Disabled</current_mig></mig_mode>
    <mig_devices>None</mig_devices>
    <serial>1234500000777</serial>
    <uuid>GPU-aaaa1111-2222-3333-4444-555566667777</uuid>
    <minor_number>1</minor_number>
    <multigpu_board>No</multigpu_board>
    <board_id>0x3b00</board_id>
    <inforom_version><img_version>S100.0001.00.01</img_version><pwr_object>N/A</pwr_object></inforom_version>
    <gpu_recovery_action>None</gpu_recovery_action>
    <pci>
      <pci_device_id>233010DE</pci_device_id>
      <pci_bus_id>00000000:3B:00.0</pci_bus_id>
      <pci_gpu_link_info>
        <pcie_gen><max_link_gen>5</max_link_gen><current_link_gen>4</current_link_gen></pcie_gen>
        <link_widths><max_link_width>16x</max_link_width><current_link_width>16x</current_link_width></link_widths>
      </pci_gpu_link_info>
      <rx_util>300 KB/s</rx_util>
    </pci>
    <fan_speed>N/A</fan_speed>
    <performance_state>P2</performance_state>
    <clocks_event_reasons>
      <clocks_event_reason_gpu_idle>Not Active</clocks_event_reason_gpu_idle>
      <clocks_event_reason_sw_power_cap>Active</clocks_event_reason_sw_power_cap>
      <clocks_event_reason_hw_thermal_slowdown>Not Active</clocks_event_reason_hw_thermal_slowdown>
    </clocks_event_reasons>
    <clocks_event_reasons_counters>
      <clocks_event_reasons_counters_sw_power_cap>2500000 us</clocks_event_reasons_counters_sw_power_cap>
    </clocks_event_reasons_counters>
    <fb_memory_usage><total>81920 MiB</total><reserved>500 MiB</reserved><used>4100 MiB</used><free>77320 MiB</free></fb_memory_usage>
    <utilization><gpu_util>57 %</gpu_util></utilization>
    <ecc_mode><current_ecc>Enabled</current_ecc><pending_ecc>Enabled</pending_ecc></ecc_mode>
    <ecc_errors>
      <volatile>
        <sram_correctable>0</sram_correctable>
        <sram_uncorrectable_parity>0</sram_uncorrectable_parity>
        <sram_uncorrectable_secded>0</sram_uncorrectable_secded>
        <dram_correctable>0</dram_correctable>
        <dram_uncorrectable>0</dram_uncorrectable>
      </volatile>
      <aggregate>
        <sram_correctable>1</sram_correctable>
        <sram_uncorrectable_parity>2</sram_uncorrectable_parity>
        <sram_uncorrectable_secded>4</sram_uncorrectable_secded>
        <dram_correctable>8</dram_correctable>
        <dram_uncorrectable>16</dram_uncorrectable>
      </aggregate>
    </ecc_errors>
    <remapped_rows>
      <remapped_row_corr>0</remapped_row_corr>
      <remapped_row_unc>0</remapped_row_unc>
      <remapped_row_pending>No</remapped_row_pending>
      <remapped_row_failure>No</remapped_row_failure>
    </remapped_rows>
    <temperature>
      <gpu_temp>61 C</gpu_temp>
      <gpu_temp_tlimit>26 C</gpu_temp_tlimit>
      <gpu_temp_max_tlimit_threshold>-8 C</gpu_temp_max_tlimit_threshold>
      <gpu_temp_slow_tlimit_threshold>-2 C</gpu_temp_slow_tlimit_threshold>
    </temperature>
    <module_power_readings><instant_power_draw>900.00 W</instant_power_draw></module_power_readings>
    <gpu_power_readings>
      <average_power_draw>410.00 W</average_power_draw>
      <instant_power_draw>412.25 W</instant_power_draw>
      <current_power_limit>700.00 W</current_power_limit>
    </gpu_power_readings>
    <clocks><sm_clock>1755 MHz</sm_clock><mem_clock>2600 MHz</mem_clock></clocks>
    <max_clocks><sm_clock>1980 MHz</sm_clock></max_clocks>
    <supported_clocks>
      <supported_mem_clock>
        <value>2600 MHz</value>
        <supported_graphics_clock>1980 MHz</supported_graphics_clock>
        <supported_graphics_clock>1755 MHz</supported_graphics_clock>
      </supported_mem_clock>
    </supported_clocks>
    <processes>
      <process_info>
        <pid>4242</pid>
        <type>C</type>
        <process_name>/opt/café/train</process_name>
        <used_memory>4096 MiB</used_memory>
      </process_info>
    </processes>
  </gpu>
  <gpu id="00010000:00:00.0">
    <product_name>Sample H1</product_name>
    <mig_mode><current_mig>Enabled</current_mig></mig_mode>
    <mig_devices>
      <mig_device>
        <index>0</index>
        <gpu_instance_id>1</gpu_instance_id>
        <compute_instance_id>0</compute_instance_id>
        <device_attributes><shared><multiprocessor_count>60</multiprocessor_count></shared></device_attributes>
        <fb_memory_usage><total>40000 MiB</total><used>40 MiB</used><free>39960 MiB</free></fb_memory_usage>
      </mig_device>
      <mig_device>
        <index>1</index>
        <gpu_instance_id>5</gpu_instance_id>
        <compute_instance_id>0</compute_instance_id>
        <fb_memory_usage><total>20000 MiB</total><used>1000 MiB</used><free>19000 MiB</free></fb_memory_usage>
      </mig_device>
    </mig_devices>
    <uuid>GPU-bbbb1111-2222-3333-4444-555566667777</uuid>
    <minor_number>0</minor_number>
    <fb_memory_usage>
      <total>Insufficient Permissions</total>
      <used>Insufficient Permissions</used>
      <free>Insufficient Permissions</free>
    </fb_memory_usage>
    <utilization><gpu_util>N/A</gpu_util></utilization>
    <temperature><gpu_temp>35 C</gpu_temp></temperature>
    <processes>
      <process_info>
        <gpu_instance_id>5</gpu_instance_id>
        <compute_instance_id>0</compute_instance_id>
        <pid>777</pid>
        <type>C+G</type>
        <process_name></process_name>
        <used_memory>N/A</used_memory>
      </process_info>
    </processes>
  </gpu>
</nvidia_smi_log>
