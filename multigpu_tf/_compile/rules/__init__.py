"""One rule for each family of ops. An op that is in no table runs once, on gathered inputs.

That is always right, so a rule only saves time: it says along which axes an op can be cut, so that
each tower runs it on its own rows. ``print(plan(...))`` names the ops that lack one.

**Adding a rule.** ``MatrixSolve`` takes matrices ``[..., M, M]`` and right-hand sides
``[..., M, k]``, and gives solutions ``[..., M, k]``.

1. Write those shapes as an equation, in the file of the op's family, here ``linalg.py``::

       batched(RULES, "MatrixSolve", "*MM,*Mk->*Mk")

   ``*`` is any number of batch axes. They can be cut, and so can a small letter: each column
   ``k`` is solved alone. A capital cannot, as the op combines elements along it. If an input
   arrives cut along ``*`` or ``k``, the planner cuts each tensor that has that axis, copies the
   others to every tower, and puts a copy of the op on each. Cut along ``M``, it is gathered.

2. Add options where they apply; ``plan.signature.Signature`` lists them. ``summed="*"`` says that
   an output without the batch axes is a sum over them, as a weight's gradient is.
   ``needs_a_row=True`` is for a kernel that fails on an empty batch, which a tower may have.

3. Add a case to ``ON_TOWERS`` in ``tests/partition/test_rules_registry.py``::

       "solve": lambda x, ids: linalg.solve(square(x), x),

   The test compares values and gradients with one device's, for open and static row counts and
   with an empty tower. It fails while any op of the gradient still gathers rows.

**Where an equation is not enough,** write a function under ``@RULES.rule("Type")``. It is given
the ``Node``, whose inputs' shapes and layouts are known, builds no ops, and returns one of:

- a ``Signature``, if the axes depend on an attribute, as in ``linalg._singular_values``;
- a ``Strategy`` with a ``build``, if the towers must run other ops than copies of this one, as in
  ``sequences._ctc_loss``. ``build`` is called later, with an ``OpBuilder``;
- None, if too little is known of the node, which then runs once.
"""

from __future__ import annotations

from multigpu_tf._compile.rules import (
    control,
    elementwise,
    images,
    indexing,
    linalg,
    normalization,
    products,
    random,
    reductions,
    reshaping,
    row_numbers,
    sequences,
    slicing,
)
from multigpu_tf._compile.rules.table import Rule

RULES: dict[str, Rule] = {
    kind: rule
    for family in (
        control,
        elementwise,
        images,
        indexing,
        linalg,
        row_numbers,
        normalization,
        products,
        random,
        reductions,
        reshaping,
        sequences,
        slicing,
    )
    for kind, rule in family.RULES.items()
}
