#ifndef ATTND_SERVER_OPS_SELF_TEST_H_
#define ATTND_SERVER_OPS_SELF_TEST_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/device/device.h"

namespace attnd::ops {

// Runs a few requests on each family of the device's kernels, and compares them with the float64
// reference. Returns the kernels that passed, in words, or an error that names the first that did
// not. A request for which the device has too little memory is left out. Nothing else may be using
// the device.
absl::StatusOr<std::string> SelfTest(const std::unique_ptr<Device>& device);

}  // namespace attnd::ops

#endif  // ATTND_SERVER_OPS_SELF_TEST_H_
