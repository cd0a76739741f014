"""Read and write the HDF5 file, for the writer and the viewer alike."""
