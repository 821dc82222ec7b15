"""`osvhpc debug`: the agent serves gdb from a few operations that each guest's runtime has."""
