"""How our kernels get into what Relay builds, and how they are launched there."""
