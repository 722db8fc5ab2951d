// What /proc says about the sandbox's processes.
#pragma once

#include <stdint.h>

// The longest that any live thread has stood ready to run without a CPU.
int64_t longest_run_delay_ns(void);
