"""The kernels between the products. They serve with any choice of product backend."""
