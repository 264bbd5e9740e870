# The op table. A row gives the op's name, its functor, its header in ffi/ and its back ends.
# Translation units, the handler registry and what Python sees all follow from it.
jax_mta_op(functions        Functions       ops/functions.h   cpu cuda hip)
jax_mta_op(arithmetic       Arithmetic      ops/arithmetic.h  cpu cuda hip)
jax_mta_op(accumulate       Accumulate      ops/accumulate.h  cpu cuda hip)
jax_mta_op(accumulate_norms AccumulateNorms ops/accumulate.h  cpu cuda hip)
jax_mta_op(clear            Clear           ops/clear.h       cpu cuda hip)
jax_mta_op(pack             Pack            ops/pack.h        cpu cuda hip)
include(${CMAKE_CURRENT_LIST_DIR}/../ffi/rules/op_table.cmake)  # The optimizers.
jax_mta_op(max              Max             ops/max.h         cpu cuda hip)
jax_mta_op(sum_abs          SumAbs          ops/sum_abs.h     cpu cuda hip)
jax_mta_op(sum_squares      SumSquares      ops/sum_squares.h cpu cuda hip)
