// Most calls end in an exception, and one in 200 takes 3 ms.
#include <chrono>
#include <stdexcept>
#include <thread>

namespace shop {
volatile long sink;

__attribute__((noipa)) void reprice() {
  auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(3);
  while (std::chrono::steady_clock::now() < end)
    for (int i = 0; i < 20000; i++) sink = sink + i;
}

struct Cart {
  __attribute__((noipa)) long total(long id) {
    if (id % 200 != 199) throw std::runtime_error("empty");
    reprice();
    return sink;
  }
};
}

int main() {
  shop::Cart cart;
  for (long id = 0;; id++) {
    try {
      cart.total(id);
    } catch (const std::runtime_error &) {
      if (id % 100 == 50) std::this_thread::sleep_for(std::chrono::milliseconds(4));
    }
  }
}
