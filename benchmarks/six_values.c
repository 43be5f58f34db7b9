/* The floor for compare.py: the six-value sample in plain C, with no header needed. */

typedef void *handle;
struct memory { unsigned version; unsigned long long total, reserved, free, used; };

int nvmlDeviceGetHandleByIndex_v2(unsigned, handle *);
int nvmlDeviceGetMemoryInfo_v2(handle, struct memory *);
int nvmlDeviceGetUtilizationRates(handle, unsigned[2]);
int nvmlDeviceGetTemperature(handle, int, unsigned *);
int nvmlDeviceGetPowerUsage(handle, unsigned *);
int nvmlDeviceGetClockInfo(handle, int, unsigned *);

enum { CHIP_SENSOR = 0, SM_CLOCK = 1, MEMORY_CLOCK = 2 };

static handle device;

int prepare(void)
{
    return nvmlDeviceGetHandleByIndex_v2(0, &device);
}

int sample(int times)
{
    struct memory memory = {.version = sizeof memory | 2 << 24};
    unsigned utilization[2], value;
    int status = 0;

    while (times-- > 0) {
        status |= nvmlDeviceGetMemoryInfo_v2(device, &memory);
        status |= nvmlDeviceGetUtilizationRates(device, utilization);
        status |= nvmlDeviceGetTemperature(device, CHIP_SENSOR, &value);
        status |= nvmlDeviceGetPowerUsage(device, &value);
        status |= nvmlDeviceGetClockInfo(device, SM_CLOCK, &value);
        status |= nvmlDeviceGetClockInfo(device, MEMORY_CLOCK, &value);
    }
    return status;
}
