"""The contract between the host and the kernels, each part of which is stated once, here.

shape      sizes and their limits          structs    the kernels' arguments and records
constants  enums and numbers               layout     offsets in the heap, the plan and the status
bits       words that hold several fields  outputs    sizes and strides of results
formats    how rows travel                 config     writes all of that as config.h
"""
