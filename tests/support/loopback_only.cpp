// Preloaded into launchers that listen on every interface and have no option against it.
#include <dlfcn.h>
#include <netinet/in.h>
#include <sys/socket.h>

extern "C" int bind(int socket, const sockaddr* address, socklen_t length) noexcept {
  static const auto next = reinterpret_cast<decltype(&bind)>(dlsym(RTLD_NEXT, "bind"));
  if (address->sa_family == AF_INET) {
    auto own = *reinterpret_cast<const sockaddr_in*>(address);
    if (own.sin_addr.s_addr == htonl(INADDR_ANY)) own.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return next(socket, reinterpret_cast<sockaddr*>(&own), sizeof own);
  }
  if (address->sa_family == AF_INET6) {
    auto own = *reinterpret_cast<const sockaddr_in6*>(address);
    if (IN6_IS_ADDR_UNSPECIFIED(&own.sin6_addr)) {
      int only_v6 = 0;
      socklen_t size = sizeof only_v6;
      getsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &only_v6, &size);
      own.sin6_addr = in6addr_loopback;
      if (!only_v6) {  // its clients come to 127.0.0.1
        own.sin6_addr.s6_addr32[2] = htonl(0xffff);
        own.sin6_addr.s6_addr32[3] = htonl(INADDR_LOOPBACK);
      }
    }
    return next(socket, reinterpret_cast<sockaddr*>(&own), sizeof own);
  }
  return next(socket, address, length);
}
