#pragma once

// Plans what `choose` picks for the device on the command line, and runs no thread.
void check_limits();
