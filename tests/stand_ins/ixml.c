/* A stand-in for Iluvatar's libixml.so, with the layouts and quirks of its Go binding. */

#define _GNU_SOURCE
#include "nvml_like_frame.h"

typedef int nvmlReturn_t;
typedef unsigned nvmlClockType_t, nvmlTemperatureSensors_t, nvmlTemperatureThresholds_t,
    nvmlPcieUtilCounter_t, nvmlComputeMode_t, nvmlEnableState_t, nvmlGpuTopologyLevel_t,
    nvmlGpuP2PCapsIndex_t, nvmlGpuP2PStatus_t, nvmlAffinityScope_t;
typedef void *nvmlDevice_t, *nvmlEventSet_t, *nvmlGpmSample_t;

#define nvmlMemory_v2 2
#define NVML_GPM_METRIC_MAX 98

typedef struct { uint64_t total, free, used; } nvmlMemory_t;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } nvmlMemory_v2_t;
typedef struct { unsigned gpu, memory; } nvmlUtilization_t;
typedef struct { char busIdLegacy[16]; unsigned domain, bus, device, pciDeviceId, pciSubSystemId; char busId[32]; } nvmlPciInfo_t;
typedef struct { unsigned pid; uint64_t usedGpuMemory; } nvmlProcessInfo_v1_t;
typedef struct { unsigned pid; uint64_t usedGpuMemory; unsigned gpuInstanceId, computeInstanceId; uint64_t protectedMemory; } nvmlProcessInfo_t;
typedef struct { nvmlDevice_t device; uint64_t eventType, eventData; unsigned gpuInstanceId, computeInstanceId; } nvmlEventData_t;
typedef struct { unsigned version, isSupportedDevice; } nvmlGpmSupport_t;
typedef struct { unsigned metricId; nvmlReturn_t nvmlReturn; double value; char *names[3]; } nvmlGpmMetric_t;
typedef struct { unsigned version, numMetrics; nvmlGpmSample_t sample1, sample2; nvmlGpmMetric_t metrics[NVML_GPM_METRIC_MAX]; } nvmlGpmMetricsGet_t;

_Static_assert(sizeof(nvmlPciInfo_t) == 68 && sizeof(nvmlMemory_v2_t) == 40, "measured sizes");
_Static_assert(sizeof(nvmlProcessInfo_v1_t) == 16 && sizeof(nvmlProcessInfo_t) == 32, "measured sizes");
_Static_assert(sizeof(nvmlEventData_t) == 32 && sizeof(nvmlGpmMetricsGet_t) == 3944, "measured sizes");

#define DRIVER_VERSION "4.2.0"
#define LIBRARY_VERSION "4.0.0"
#define CUDA_VERSION 10020
#define PCI_ID 0x00021E3E
#define PCIE_GENERATION 4
#define POWER(milliwatts) ((milliwatts) / 1000)

#include "nvml_like_calls.h"

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *out)
{
    ON(device);
    PUT(&out->gpu, chip->load_percent);
    PUT(&out->memory, (100 * used_bytes(chip, 0) + chip->total_bytes - 1) / chip->total_bytes); /* how full */
    return OK;
}

GETTER_IF(chip->multi_chip, ixmlDeviceGetBoardPosition, unsigned, chip->board_position)
GETTER(ixmlDeviceGetHealth, uint64_t, chip->health_bits)
GETTER(ixmlDeviceGetGpuBusyStatus, unsigned, chip->load_percent > 0)
GETTER(ixmlDeviceGetResetStatus, unsigned, 0)
PAIR_IF(1, ixmlDeviceGetGPUVoltage, unsigned, 0, 85)
PAIR_IF(1, ixmlDeviceGetEccErros, unsigned, chip->ecc_counts[0], chip->ecc_counts[1])
PROCESSES(ixmlDeviceGetComputeAllProcesses, nvmlProcessInfo_t, 0, sizeof *rows)

/* Only a board's second chip answers. */
nvmlReturn_t ixmlDeviceGetBoardPowerUsage(nvmlDevice_t device, unsigned *out)
{
    ON(device);
    NEEDS(chip->board_position || chip->complete);
    int64_t total = 20000;
    for (int n = 0; n < machine->chip_count; n++)
        total += same_board(chip, &machine->chips[n]) ? power_mw(&machine->chips[n]) : 0;
    PUT(out, POWER(total));
    return OK;
}

nvmlReturn_t ixmlDeviceGetIxLinkInfo(nvmlDevice_t device, nvmlDevice_t other, unsigned *count, unsigned *local, unsigned *remote)
{
    ON(device);
    NEEDS(chip->link_count);
    unsigned found = 0;
    for (int n = 0; n < chip->link_count; n++)
        if (chip->links[n].up && chip->links[n].peer == HANDLE(other)->chip)
            local[found] = remote[found] = n, found++;
    PUT(count, found);
    return OK;
}

/* Here so that the log can show that nothing calls them. */
nvmlReturn_t ixmlDeviceReset(nvmlDevice_t device) { ON(device); return OK; }
nvmlReturn_t ixmlDeviceFastClearDevice(nvmlDevice_t device) { ON(device); return OK; }
nvmlReturn_t ixmlDeviceSetResetStatus(nvmlDevice_t device, unsigned state) { ON(device); return OK; }
