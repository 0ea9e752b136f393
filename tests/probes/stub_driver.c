/* Three cards of 16 GiB behind NVML's and CUDA's C interfaces. Handle h, 1 to 3, has used h GiB. STUB picks quirks.
 * With "mig" there is one card, and handles 4 and 5 are its slices of 6 GiB. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GIB (1ULL << 30)
typedef unsigned long long u64;
typedef struct { unsigned pid; u64 used; unsigned instance, compute; } Process;
static int ready;
static int quirk(const char *name) { return getenv("STUB") && strstr(getenv("STUB"), name); }
static int is_slice(long card) { return card == 4 || card == 5; }

int nvmlInitWithFlags(unsigned flags) { ready = getpid(); return quirk("no-driver") ? 9 : 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = quirk("mig") ? 1 : 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1;
    if ((index == 0 && quirk("first-refused")) || (index == 2 && quirk("last-refused"))) return 4;
    return index < 3 ? 0 : 2;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) { *card = 7; return strcmp(uuid, "MIG-abc") ? 6 : 0; }
int nvmlDeviceGetName(long card, char *name, unsigned size) { sprintf(name, "Card %ld", quirk("mixed") ? card : 0); return 0; }
int nvmlDeviceGetUUID(long card, char *uuid, unsigned size) {
    sprintf(uuid, "%s-0%ld000000-0000-0000-0000-000000000000", is_slice(card) ? "MIG" : "GPU", card);
    return 0;
}
int nvmlDeviceGetMemoryInfo(long card, u64 *memory) {
    long total = is_slice(card) ? 6 : 16;
    memory[0] = total * GIB, memory[1] = (total - card) * GIB, memory[2] = card * GIB;
    return ready != getpid() ? 1 : quirk("unified") ? 3 : quirk("lost") ? 15 : 0;
}
#ifndef OLD
int nvmlDeviceGetMigMode(long card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return quirk("mig") ? 0 : 3;
}
int nvmlDeviceGetMaxMigDeviceCount(long card, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetMigDeviceHandleByIndex(long card, unsigned index, long *slice) {
    *slice = 3 + index;
    if (quirk("hidden-slices")) return 4;
    return index == 1 || (index == 2 && quirk("two-slices")) ? 0 : 6;
}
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

/* CUDA finds the last of mixed cards fastest, does not count a refused card, and computes on the second slice. */
int cuInit(unsigned flags) { return quirk("no-cuda") ? 100 : 0; }
int cuDeviceGet(int *device, int ordinal) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES"); /* one number, where a test comes this far */
    int number = ordinal + (visible ? atoi(visible) : 0);
    *device = quirk("mixed") ? 3 - number : 1 + number + quirk("first-refused");
    return number < (quirk("mig") ? 1 : 3 - quirk("refused")) ? 0 : 101;
}
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0, 16); uuid[0] = device; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return cuDeviceGetUuid(uuid, quirk("mig") ? 5 : device); }
