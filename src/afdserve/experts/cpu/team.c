/* Keeps a team's threads on separate cores, without binding them.
 *
 * On a nearly full host, Linux may wake two of them on one core and leave them there while another
 * core idles. At every barrier one then spins out its time while the other waits to run, and a
 * layer takes twenty times as long. Binding would instead collide with other ranks on the host.
 */
#include <sched.h>

typedef struct {
    char taken[CPU_SETSIZE];
} Cores;

/* Every thread calls this as the team starts. The second to arrive on a core moves off it. */
static void take_a_core(Cores *cores) {
    const int own = sched_getcpu();
    if (own < 0 || own >= CPU_SETSIZE) return;
    if (!__atomic_exchange_n(&cores->taken[own], 1, __ATOMIC_RELAXED)) return;
    cpu_set_t allowed, others;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (__atomic_load_n(&cores->taken[core], __ATOMIC_RELAXED)) CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}
