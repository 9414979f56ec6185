#ifndef ATTND_SERVER_SIZING_H_
#define ATTND_SERVER_SIZING_H_

#include "server/device/machine.h"
#include "server/flags.h"

namespace attnd {

// Gives each budget that is 0 its share of the machine's memory, and logs the result.
void FitToMachine(const Machine& machine, Flags& flags);

}  // namespace attnd

#endif  // ATTND_SERVER_SIZING_H_
