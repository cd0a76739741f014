#include <Python.h>

#include <pthread.h>
#include <time.h>

#include "hook.h"
#include "patch.h"
#include "stacks.h"
#include "step_log.h"

#define ALLOC_SYMBOL "_ZN3c109alloc_cpuEm"
#define FREE_SYMBOL "_ZN3c108free_cpuEPv"
#define SPINS 100
#define MOST_KEPT_NAMES 10000
#define TICKS (1 << 17) /* of an event's time, in a second */

Hook hook;
Collection collection;
static bool lock; /* apart from `hook`, which is copied and cleared while other threads try this */
static bool frames_may_be_freed;

static const char *const CALLERS[] = {"libc10.so", "libtorch_cpu.so", NULL};

/* These stay set for good: a tensor may keep `hooked_free` as its deleter after we are removed. */
static void *(*real_alloc)(size_t);
static void (*real_free)(void *);
static destructor real_code_dealloc;

/* A mutex costs two atomic operations where this costs one, and it is nearly always free. */
void hook_lock(void) {
    for (int tries = 0; __atomic_test_and_set(&lock, __ATOMIC_ACQUIRE); tries++)
        if (tries >= SPINS) nanosleep(&(struct timespec){.tv_nsec = 1000}, NULL);
}

void hook_unlock(void) { __atomic_clear(&lock, __ATOMIC_RELEASE); }

static void log_event(const Entry *block, int8_t action) {
    if (hook.event_count == hook.event_limit) {
        hook.lost_events++;
        return;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    /* A binary fraction of about 8 microseconds leaves low bits zero, which compress. */
    double time = now.tv_sec + (now.tv_nsec * (int64_t)TICKS / 1000000000) / (double)TICKS;
    uint32_t stack = action == ALLOC ? block->number : 0;
    hook.events[hook.event_count++] = (Event){time, block->key, block->size, hook.clock, stack, action};
}

/* At random, since every Nth block would fall on the same lines in each turn of a loop. */
static bool wants_stack(size_t size) {
    if (frames_may_be_freed) return false;
    if (size >= SMALL_BYTES || hook.events) return true;
    hook.random = hook.random * 6364136223846793005u + 1442695040888963407u;
    return ((hook.random >> 40) & hook.stack_mask) == 0;
}

static void note_alloc(void *address, size_t size) {
    hook.allocations++;
    Entry *block = table_add(&hook.blocks, (uintptr_t)address);
    if (!block) {
        hook.lost_blocks++;
        return;
    }
    hook.live_bytes += size - block->size; /* not 0 if some other library freed this address unseen */
    if (hook.live_bytes > hook.peak_bytes) hook.peak_bytes = hook.live_bytes;
    block->size = size;
    block->clock = hook.clock;
    block->number = wants_stack(size) ? stacks_current() : 0;
    if (hook.events) log_event(block, ALLOC);
    step_log_alloc(CPU, block->key, size, hook.live_bytes, block->number);
}

static void note_free(void *address) {
    Entry *block = table_find(&hook.blocks, (uintptr_t)address);
    if (!block) return; /* older than the hook */
    hook.frees++;
    hook.live_bytes -= block->size;
    collection_note_free(CPU, block->size);
    if (hook.events) log_event(block, FREE);
    if (!step_log_ignores(block)) step_log_free(CPU, block->key, block->size, hook.live_bytes);
    table_remove(&hook.blocks, block);
}

/* Out of memory, `real_alloc` throws a C++ exception through this frame, so no lock is held around it. */
static void *hooked_alloc(size_t size) {
    void *address = real_alloc(size);
    if (address) {
        hook_lock();
        if (hook.installed) note_alloc(address, size);
        hook_unlock();
    }
    return address;
}

/* Noted first: once it is freed, another thread may be given the address. */
static void hooked_free(void *address) {
    if (address) {
        hook_lock();
        note_free(address);
        hook_unlock();
    }
    real_free(address);
}

/* torch's profiler keeps bare pointers to the names of code that it saw run, such as an imported module's.
 * Freed names mostly lie untouched until it reads them, but our own allocations would write over them. */
static void keep_names_for_profiler(PyCodeObject *code) {
    static int kept;
    if (!PyThreadState_Get()->c_profilefunc || kept == MOST_KEPT_NAMES) return;
    kept++;
    Py_XINCREF(code->co_name);
    Py_XINCREF(code->co_filename);
}

/* Before 3.12 there is no other way to hear of a code object's end without holding the GIL at its use. */
static void hooked_code_dealloc(PyObject *code) {
    hook_lock();
    stacks_forget_code(code);
    hook_unlock();
    keep_names_for_profiler((PyCodeObject *)code);
    real_code_dealloc(code);
}

const char *hook_install(size_t most_blocks, uint32_t most_stacks) {
    if (hook.installed) return NULL;
    if (!stacks_are_readable()) return "this Python lays out its frames in another way";
    if (!real_alloc) {
        if (!(real_free = patch_find(FREE_SYMBOL)) || !(real_alloc = patch_find(ALLOC_SYMBOL)))
            return "no loaded libc10 has alloc_cpu and free_cpu";
        /* A fork while another thread holds the lock would leave it held for ever in the child. */
        pthread_atfork(hook_lock, hook_unlock, hook_unlock);
    }
    if (!real_code_dealloc) {
        real_code_dealloc = PyCode_Type.tp_dealloc;
        PyCode_Type.tp_dealloc = hooked_code_dealloc;
    }
    hook_lock();
    hook.blocks.limit = most_blocks;
    bool ready = hook.installed = stacks_open(most_stacks);
    hook_unlock();
    /* Frees first, so that no block is seen born and not seen to die. */
    if (ready && patch_slots(CALLERS, FREE_SYMBOL, hooked_free) > 0 &&
        patch_slots(CALLERS, ALLOC_SYMBOL, hooked_alloc) > 0)
        return NULL;
    hook_remove();
    return ready ? "this build of torch does not call its allocator through a slot that can be patched"
                 : "no memory for its tables";
}

void hook_stop_reading_frames(void) {
    hook_lock();
    frames_may_be_freed = true;
    step_log_stop_for_good();
    hook_unlock();
}

void hook_remove(void) {
    if (!real_alloc) return;
    step_log_close();
    patch_slots(CALLERS, ALLOC_SYMBOL, real_alloc);
    patch_slots(CALLERS, FREE_SYMBOL, real_free);
    /* If somebody has wrapped ours in turn, it has to stay. */
    if (PyCode_Type.tp_dealloc == hooked_code_dealloc) {
        PyCode_Type.tp_dealloc = real_code_dealloc;
        real_code_dealloc = NULL;
    }
    hook_lock();
    stacks_close();
    table_clear(&hook.blocks);
    pages_give_back(hook.events, hook.event_limit * sizeof(Event));
    hook = (Hook){0};
    hook_unlock();
}
