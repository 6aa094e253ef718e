# It reaches CUDA only through the driver's plugin, so a machine without a GPU can still be one end of it.
tensorway_add_plugin(cuda_staged cuda_staged.cc)
