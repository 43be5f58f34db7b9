/* A vendor's library, with one result of each C type. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

struct readings {
    int8_t i8; uint8_t u8; int16_t i16; uint16_t u16; int32_t i32; uint32_t u32;
    int64_t i64; uint64_t u64; float f32; double f64;
};

struct readings readings;
int status, pause_microseconds;
atomic_int calls, inside, running, misuses;

int acmeInit(void) { running++; return 0; }

int acmeShutdown(void)
{
    misuses += inside;
    running--;
    return 0;
}

int acmeRead(struct readings *out)
{
    inside++;
    calls++;
    misuses += !running;
    if (pause_microseconds)
        usleep(pause_microseconds);
    *out = readings;
    inside--;
    return status;
}

int acmeEcho(void *handle, int number, const char *text, uint64_t *first, int *second)
{
    *first = (uintptr_t)handle + strlen(text);
    *second = number;
    return 0;
}

int acmeSum(int a, int b, int c, int d, int e, int f, int *out)
{
    *out = a + b + c + d + e + f;
    return 0;
}

int acmeName(int junk, char *out, unsigned capacity)
{
    strncpy(out, junk ? "\xf8\x95" : "Acme One", capacity);
    return 0;
}
