#ifndef ATTND_SERVER_SIZING_H_
#define ATTND_SERVER_SIZING_H_

#include "absl/status/status.h"
#include "server/device/machine.h"
#include "server/flags.h"

namespace attnd {

// Gives each budget that was not set its share of the machine's memory or disk, and logs the
// result. Fails if --spill-disk asks for a folder that cannot be written.
absl::Status FitToMachine(const Machine& machine, Flags& flags);

}  // namespace attnd

#endif  // ATTND_SERVER_SIZING_H_
