#include "tools/commands.h"

int main(int argc, char** argv) { return warmfuse::tools::run_command(argc, argv); }
