// The steps in which ranks talk through the group's store. syncnorm/_exchange/ does them.
#pragma once

#include <cstdlib>

#include "ops/batch_norm/call.h"
#include "ops/batch_norm/errors.h"

namespace syncnorm::batch_norm {

struct Rendezvous {
  std::string group;
  int64_t tag, channels, instance;
  std::string description;
  MaybeTensor moments;
  Tensor like;  // on the device that the group will use
  bool has_kernels;

  SYNCNORM_FIELDS(group, tag, channels, instance, description, moments, like, has_kernels)
};

// The switch is read at each exchange, so that it also reaches a model that is compiled already.
inline void check_desync_if_debugging(const Call& call, int64_t channels) {
  const char* const value = std::getenv("SYNCNORM_DEBUG");
  if (!value || !*value || std::string_view(value) == "0") return;
  static const Operator<Rendezvous> check("syncnorm::batch_norm_check_desync");
  const int64_t tag = call.tag.expect_int();
  check({.group = *call.group,
         .tag = tag,
         .channels = channels,
         .instance = call.instance.expect_int(),
         .description = describe(tag, channels),
         .moments = if_defined(call.moments)});
}

// Returns nothing where the group has to serve, for this call.
inline std::optional<Group> connect_communicator(const std::string& group) {
  static const Operator<Rendezvous, std::optional<Group>> connect(
      "syncnorm::batch_norm_connect_communicator");
  return connect({.group = group});
}

// Returns the addresses of the ranks' receive buffers, the timeout in seconds, and the ranks'
// global numbers. Raises on all ranks if any can't take part.
inline auto connect_peers(const std::string& group, const Tensor& like, bool has_kernels) {
  using Connection = std::tuple<std::vector<int64_t>, double, std::vector<int64_t>>;
  static const Operator<Rendezvous, Connection> connect("syncnorm::batch_norm_connect_peers");
  return connect({.group = group, .like = like, .has_kernels = has_kernels});
}

}  // namespace syncnorm::batch_norm
