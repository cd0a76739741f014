"""The process that turns journals into one HDF5 file."""
