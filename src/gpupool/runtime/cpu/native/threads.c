// Runs a program, a list of stages, on whichever threads turn up.
//
// Threads take items from a shared counter, and the one that finishes a stage's last item opens the next
// stage. No thread is ever waited for unless it holds an item.

#include "kernel.h"

#define SPINS 2048  // some tens of microseconds: enough to bridge the end of a stage, and no more

#define READ(field) __atomic_load_n(&(field), __ATOMIC_SEQ_CST)
#define WRITE(field, value) __atomic_store_n(&(field), value, __ATOMIC_SEQ_CST)
#define SWAP(field, value) __atomic_exchange_n(&(field), value, __ATOMIC_SEQ_CST)
#define OWN_LINE __attribute__((aligned(CACHE_LINE)))

typedef struct {
    const Kernel *kernel;
    const void *arguments;
} Stage;

typedef struct {
    OWN_LINE i64 asleep;  // whoever else clears this must release `lock`, once
    void *lock;
} Seat;

typedef struct {
    // The host's locks, which are all that is needed of an operating system.
    int (*acquire)(void *lock, int wait);
    void (*release)(void *lock);
    i64 threads, closed;

    // Items are numbered upward for the life of the team, so a late thread cannot mistake one for another.
    OWN_LINE i64 taken;
    i64 done;
    i64 first, end;  // the items of the open stage
    i64 shares;      // a thread takes one part in this many of the items that are left
    i64 finished;
    const Stage *stage;
    const Batch *batch;

    Seat seats[];  // seat 0 is the caller's
} Team;

INLINE void relax(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static int wake(Team *team, i64 thread) {
    Seat *seat = &team->seats[thread];
    if (!READ(seat->asleep) || !SWAP(seat->asleep, 0)) return 0;
    team->release(seat->lock);
    return 1;
}

// Opens the first stage from `stage` on that has any work. A stage without a kernel ends the program.
static void open_stage(Team *team, const Stage *stage) {
    i64 items = 0;
    while (stage->kernel && !(items = stage->kernel->count(stage->arguments, team->batch))) stage++;
    if (!stage->kernel) {
        WRITE(team->finished, 1);
        wake(team, 0);
        return;
    }
    team->stage = stage;
    team->first = READ(team->end);
    __atomic_store_n(&team->shares, stage->kernel->even ? 2 * team->threads : items, __ATOMIC_RELAXED);
    WRITE(team->end, team->first + items);
    for (i64 thread = 0, wanted = items - 1; thread < team->threads && wanted; thread++)
        wanted -= wake(team, thread);
}

// Runs items until none is left to take. Shares shrink toward a stage's end, so threads finish together.
static void work(Team *team, i64 thread) {
    for (;;) {
        i64 from = READ(team->taken), end = READ(team->end);
        if (from >= end) return;
        i64 to = from + max(1, (end - from) / READ(team->shares));
        if (!__atomic_compare_exchange_n(&team->taken, &from, to, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
            continue;
        // The stage stays open until these items are counted as done.
        const Stage *stage = team->stage;
        const Batch *batch = team->batch;
        for (i64 item = from - team->first, last = to - team->first; item < last; item++)
            stage->kernel->run(stage->arguments, batch, item, thread);
        if (__atomic_add_fetch(&team->done, to - from, __ATOMIC_SEQ_CST) == end) open_stage(team, stage + 1);
    }
}

INLINE int is_needed(Team *team, i64 *stop) { return READ(team->taken) < READ(team->end) || READ(*stop); }

static void idle(Team *team, i64 thread, i64 *stop) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (is_needed(team, stop)) return;
        relax();
    }
    Seat *seat = &team->seats[thread];
    WRITE(seat->asleep, 1);
    if (is_needed(team, stop) && SWAP(seat->asleep, 0)) return;
    team->acquire(seat->lock, 1);
}

static void work_until(Team *team, i64 thread, i64 *stop) {
    while (work(team, thread), !READ(*stop)) idle(team, thread, stop);
}

EXPORT i64 gp_team_bytes(i64 threads) { return sizeof(Team) + threads * sizeof(Seat); }

// `team` is zeroed memory, aligned to a cache line. `locks` has a free lock for each thread.
EXPORT void gp_team_init(Team *team, i64 threads, void **locks, int (*acquire)(void *, int),
                         void (*release)(void *)) {
    team->acquire = acquire;
    team->release = release;
    team->threads = threads;
    for (i64 thread = 0; thread < threads; thread++) acquire(team->seats[thread].lock = locks[thread], 1);
}

// The life of every thread but the caller.
EXPORT void gp_team_serve(Team *team, i64 thread) { work_until(team, thread, &team->closed); }

EXPORT void gp_team_close(Team *team) {
    WRITE(team->closed, 1);
    for (i64 thread = 1; thread < team->threads; thread++) wake(team, thread);
}

// One caller at a time.
EXPORT void gp_team_run(Team *team, const Stage *stages, const Batch *batch) {
    team->batch = batch;
    WRITE(team->finished, 0);
    open_stage(team, stages);
    work_until(team, 0, &team->finished);
}
