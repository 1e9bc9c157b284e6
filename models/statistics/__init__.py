"""Target statistics: selects crosses of columns, and gives each training row their out-of-fold label statistics."""
