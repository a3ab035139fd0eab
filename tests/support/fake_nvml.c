/* A stand-in for libnvidia-ml.so.1. Every call reads the file that FAKE_NVML_STATE names, which
 * holds one "device.key value" a line and is written by fake_nvml.py. A missing key is
 * NOT_SUPPORTED, and "device.fail.Function code" makes a function fail. Device -1 is the system,
 * and slice s of card c is device 100 * (c + 1) + s. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, BAD_VERSION = 25, SYSTEM = -1 };
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } Memory2;
typedef struct { unsigned version, sensor; int degrees; } Temperature;

static __thread char state[1 << 16];

static const char *find(int device, const char *prefix, const char *key) {
  char needle[128];
  int length = snprintf(needle, sizeof needle, "\n%d.%s%s ", device, prefix, key);
  const char *found = strstr(state, needle);
  return found ? found + length : NULL;
}

static u64 number(int device, const char *key) {
  const char *text = find(device, "", key);
  return text ? strtoull(text, NULL, 10) : 0;
}

static void load(void) {
  const char *path = getenv("FAKE_NVML_STATE");
  int file = path ? open(path, O_RDONLY) : -1;
  ssize_t size = file < 0 ? 0 : read(file, state, sizeof state - 1);
  state[size < 0 ? 0 : size] = 0;
  if (file >= 0) close(file);
}

static int begin(int device, const char *function, const char *needs) {
  for (load(); number(SYSTEM, "hang"); load()) usleep(10000);
  const char *log = find(SYSTEM, "", "log");
  if (log) {
    char path[1024];
    snprintf(path, sizeof path, "%.*s", (int)strcspn(log, "\n"), log);
    FILE *file = fopen(path, "a");
    if (file) fprintf(file, "%d %s\n", getpid(), function), fclose(file);
  }
  const char *code = find(device, "fail.", function);
  if (!code) code = find(device, "fail.", "*");
  if (code) return atoi(code);
  return needs && !find(device, "", needs) ? NOT_SUPPORTED : OK;
}

#define ID ((int)(intptr_t)handle - 1)
#define HANDLE(device) ((void *)(intptr_t)((device) + 1))
#define BEGIN(device, needs) \
  int failure = begin(device, __func__, needs); \
  if (failure) return failure
#define NUMBER(function, type, key) \
  int function(void *handle, type *out) { BEGIN(ID, key); *out = number(ID, key); return OK; }

static int text(int device, const char *key, char *out, unsigned size) {
  const char *value = find(device, "", key);
  snprintf(out, size, "%.*s", (int)strcspn(value, "\n"), value);
  return OK;
}

static int processes(int device, const char *key, unsigned *count, Process *out) {
  char *at = (char *)find(device, "", key);
  unsigned room = *count;
  *count = strtoul(at, &at, 10);
  if (*count > room) return TOO_SMALL;
  for (unsigned i = 0; i < *count; i++) {
    out[i].pid = strtoul(at, &at, 10);
    out[i].memory = strtoull(at, &at, 10);
    out[i].gpu_instance = out[i].compute_instance = 0xFFFFFFFF;
  }
  return OK;
}

const char *nvmlErrorString(int code) { return "Stand-in error"; }
int nvmlInitWithFlags(unsigned flags) { BEGIN(SYSTEM, NULL); return OK; }
int nvmlShutdown(void) { BEGIN(SYSTEM, NULL); return OK; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
  BEGIN(SYSTEM, "driver");
  return text(SYSTEM, "driver", out, size);
}
int nvmlDeviceGetCount_v2(unsigned *out) {
  BEGIN(SYSTEM, NULL);
  *out = number(SYSTEM, "count");
  return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **out) {
  BEGIN(index, NULL);
  *out = HANDLE(index);
  return OK;
}
int nvmlDeviceGetName(void *handle, char *out, unsigned size) {
  BEGIN(ID, "name");
  return text(ID, "name", out, size);
}
int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) {
  BEGIN(ID, "uuid");
  return text(ID, "uuid", out, size);
}
int nvmlDeviceGetMemoryInfo(void *handle, Memory *out) {
  BEGIN(ID, "total");
  u64 used = number(ID, "used") + number(ID, "reserved");
  *out = (Memory){number(ID, "total"), number(ID, "free"), used};
  return OK;
}
int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory2 *out) {
  BEGIN(ID, "total");
  if (out->version != (sizeof *out | 2 << 24)) return BAD_VERSION;
  *out = (Memory2){out->version, number(ID, "total"), number(ID, "reserved"), number(ID, "free"),
                   number(ID, "used")};
  return OK;
}
int nvmlDeviceGetTemperature(void *handle, unsigned sensor, unsigned *out) {
  BEGIN(ID, "temperature");
  *out = number(ID, "temperature");
  return OK;
}
int nvmlDeviceGetTemperatureV(void *handle, Temperature *out) {
  BEGIN(ID, "temperature");
  if (out->version != (sizeof *out | 1 << 24)) return BAD_VERSION;
  out->degrees = number(ID, "temperature");
  return OK;
}
int nvmlDeviceGetTotalEnergyConsumption(void *handle, u64 *out) {
  BEGIN(ID, "energy");
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  double seconds = now.tv_sec + now.tv_nsec / 1e9 - number(SYSTEM, "written_ms") / 1e3;
  *out = number(ID, "energy") + (u64)(number(ID, "power") * (seconds > 0 ? seconds : 0));
  return OK;
}
int nvmlDeviceGetDriverModel_v2(void *handle, unsigned *current, unsigned *pending) {
  BEGIN(ID, "driver_model");
  *current = *pending = number(ID, "driver_model");
  return OK;
}
int nvmlDeviceGetDriverModel(void *handle, unsigned *current, unsigned *pending) {
  BEGIN(ID, "driver_model");
  *current = *pending = number(ID, "driver_model");
  return OK;
}
int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
  BEGIN(ID, "slices");
  *current = *pending = 1;
  return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *out) {
  BEGIN(ID, NULL);
  *out = number(ID, "slices") ? 7 : 0;
  return OK;
}
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **out) {
  BEGIN(ID, "slices");
  if (index >= number(ID, "slices")) return NOT_FOUND;
  *out = HANDLE(100 * (ID + 1) + index);
  return OK;
}

NUMBER(nvmlDeviceGetUtilizationRates, unsigned, "utilization") /* the struct's first field */
NUMBER(nvmlDeviceGetPowerUsage, unsigned, "power")
NUMBER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "power_limit")
NUMBER(nvmlDeviceGetDisplayActive, unsigned, "display")
NUMBER(nvmlDeviceGetCurrentClocksEventReasons, u64, "reasons")
NUMBER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "reasons")

#define PROCESSES(function, key) \
  int function(void *handle, unsigned *count, Process *out) { \
    BEGIN(ID, key); \
    return processes(ID, key, count, out); \
  }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, "compute")
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, "compute")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, "graphics")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, "graphics")

/* What torch itself looks up: to count cards, and to name other processes in an OOM's text. */
int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **out) { *out = HANDLE(0); return OK; }
int nvmlDeviceGetComputeRunningProcesses(void *handle, unsigned *count, void *out) { *count = 0; return OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { *out = 13000; return OK; }
