<?xml version="1.0" ?>
<nvidia_smi_log>
  <driver_version>390.10</driver_version>
  <attached_gpus>4</attached_gpus>
  <gpu id="0000:05:00.0">
    <product_name>Sample K2</product_name>
    <uuid>GPU-cccc1111-2222-3333-4444-555566667777</uuid>
    <multigpu_board>Yes</multigpu_board>
    <board_id>0x300</board_id>
    <fan_speed>30 %</fan_speed>
    <clocks_throttle_reasons>
      <clocks_throttle_reason_hw_slowdown>Active</clocks_throttle_reason_hw_slowdown>
      <clocks_throttle_reason_hw_thermal_slowdown>N/A</clocks_throttle_reason_hw_thermal_slowdown>
    </clocks_throttle_reasons>
    <fb_memory_usage><total>12000 MiB</total><used>0 MiB</used><free>12000 MiB</free></fb_memory_usage>
    <ecc_errors>
      <volatile>
        <single_bit><device_memory>3</device_memory><l2_cache>2</l2_cache><cbu>N/A</cbu><total>5</total></single_bit>
        <double_bit><device_memory>0</device_memory><total>0</total></double_bit>
      </volatile>
    </ecc_errors>
    <retired_pages>
      <multiple_single_bit_retirement><retired_count>0</retired_count></multiple_single_bit_retirement>
      <double_bit_retirement>
        <retired_count>1</retired_count>
        <retired_pagelist><retired_page><retired_page_address>0x00000000000abc12</retired_page_address></retired_page></retired_pagelist>
      </double_bit_retirement>
      <pending_retirement>Yes</pending_retirement>
    </retired_pages>
    <temperature><gpu_temp>44 C</gpu_temp><gpu_temp_slow_threshold>88 C</gpu_temp_slow_threshold></temperature>
    <power_readings>
      <power_draw>58.50 W</power_draw>
      <power_limit>175.00 W</power_limit>
      <enforced_power_limit>149.00 W</enforced_power_limit>
    </power_readings>
    <processes>
    </processes>
  </gpu>
  <gpu id="0000:06:00.0">
    <product_name>Sample K2</product_name>
    <uuid>GPU is lost</uuid>
    <multigpu_board>Yes</multigpu_board>
    <board_id>0x300</board_id>
    <clocks_throttle_reasons>GPU is lost</clocks_throttle_reasons>
    <fb_memory_usage><total>GPU is lost</total><used>GPU is lost</used><free>GPU is lost</free></fb_memory_usage>
    <temperature><gpu_temp>GPU is lost</gpu_temp></temperature>
    <processes>GPU is lost</processes>
  </gpu>
</nvidia_smi_log>
