/* Three cards behind NVML's and CUDA's C interfaces. Card i has used (i + 1) GiB. STUB picks a quirk. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GIB (1ULL << 30)
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 used; unsigned instance, compute; } Process;
static int ready;
static int quirk(const char *name) { return getenv("STUB") && strstr(getenv("STUB"), name); }

int nvmlInitWithFlags(unsigned flags) { ready = getpid(); return quirk("no-driver") ? 9 : 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return index < 3 ? 0 : 2; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) { *card = 7; return strcmp(uuid, "MIG-abc") ? 6 : 0; }
int nvmlDeviceGetName(long card, char *name, unsigned size) { sprintf(name, "Card %ld", quirk("mixed") ? card : 0); return 0; }
int nvmlDeviceGetUUID(long card, char *uuid, unsigned size) {
    sprintf(uuid, "GPU-0%ld000000-0000-0000-0000-000000000000", card);
    return 0;
}
int nvmlDeviceGetMemoryInfo(long card, u64 *memory) {
    memory[0] = 16 * GIB, memory[1] = (16 - card) * GIB, memory[2] = card * GIB;
    return ready != getpid() ? 1 : quirk("unified") ? 3 : quirk("lost") ? 15 : 0;
}
#ifndef OLD
int nvmlDeviceGetMemoryInfo_v2(long card, u64 *memory) {
    int status = nvmlDeviceGetMemoryInfo(card, memory + 2);
    memory[1] = memory[2], memory[2] = 0;
    return status;
}
int nvmlDeviceGetComputeRunningProcesses_v3
#else
int nvmlDeviceGetComputeRunningProcesses_v2
#endif
(long card, unsigned *count, Process *list) {
    *count = 2;
    if (!list) return 7;
    list[0] = (Process){quirk("container") ? 4000000 : getpid(), quirk("windows") ? -1ULL : GIB / 4};
    list[1] = (Process){4000001, card * GIB - GIB / 4};
    return 0;
}

/* CUDA finds the last card fastest. */
int cuInit(unsigned flags) { return quirk("no-cuda") ? 100 : 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 3 - ordinal; return ordinal < 3 ? 0 : 101; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); uuid[0] = device; return 0; }
