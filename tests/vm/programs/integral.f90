! A reduction, complex maths, a formatted file and a scratch file.
program integral
  use mpi
  implicit none
  integer :: rank, ranks, error, i
  double precision :: own, total
  character(16) :: name

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  own = 0
  do i = rank + 1, 10000, ranks
    own = own + abs(exp(cmplx(0.001d0, i, kind(own))) + 1)
  end do
  open (11, status='scratch')
  write (11, *) own
  rewind (11)
  read (11, *) own
  call MPI_Allreduce(own, total, 1, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  write (name, '(a, i0)') 'out-', rank
  open (10, file=name)
  write (10, *) own
  print *, rank, total
  call MPI_Finalize(error)
end program
