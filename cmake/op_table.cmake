# The op table. A row gives the op's name (its header is ffi/ops/<name>.h), its functor and its
# back ends. Translation units, the handler registry and what Python sees all follow from it.
jax_mta_op(adam        Adam       cpu cuda hip)
jax_mta_op(sgd         Sgd        cpu cuda hip)
jax_mta_op(sum_squares SumSquares cpu cuda hip)
