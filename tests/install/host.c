// A program that has neither the C++ nor the maths library, and gets them only through the plugin that it opens.

#include <dlfcn.h>
#include <stdio.h>

int main(int count, char** arguments) {
  void* const plugin = count == 2 ? dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL) : NULL;
  if (plugin == NULL) return puts(count == 2 ? dlerror() : "usage: host PLUGIN"), 2;
  int (*run)(void) = NULL;
  *(void**)&run = dlsym(plugin, "run");
  const int status = run();
  return dlclose(plugin) != 0 ? 2 : status;
}
