// The kernel library, as one translation unit. It is freestanding: it calls no C library.
//
// Every output is summed in an order that depends on the model and the token's position alone, never on the
// batch, its chunks or the threads. The build turns contraction off, so the compiler changes no rounding.

#include "attention.c"
#include "matrix.c"
#include "norm.c"
#include "product.c"
#include "rope.c"
#include "rounded.c"
#include "threads.c"

#ifdef _WIN32
// What a C library would give a DLL. Linkers differ in the name of the entry point.
int _fltused;
int _DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
#endif
