/* Redirect the calls that torch's libraries make through their global offset tables. */
#ifndef MEMVIEWER_PATCH_H
#define MEMVIEWER_PATCH_H

/* The address of a function of the loaded libtorch_cpu or libc10, or NULL. */
void *patch_find(const char *symbol);

/* Point the slots for `symbol` in `libraries`, a list that ends with NULL, at `target`. Gives their number,
 * or -1 if one could not be written. `symbol` must be a literal: it is kept. */
int patch_slots(const char *const *libraries, const char *symbol, void *target);

#endif
