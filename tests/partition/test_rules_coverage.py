"""TensorFlow's ``pfor`` lists the ops that it can run on a batch. We must not forget any."""

import collections
import re

import pytest
from tensorflow.python.ops.parallel_for import pfor

from multigpu_tf._compile import rules
from multigpu_tf._compile.rules.table import Table
from tests.support import IS_V1

WITHOUT_A_RULE = {
    "it is opened up before planning": r"(Stateless)?(Case|If|While)|(Stateful)?PartitionedCall",
    "containers are planned as families": r"(Optional|Stack|TensorArray|TensorList)\w+",
    "a side effect happens once": r"Assert|Print(V2)?",
    "it works on text, on the host": r"DecodeCSV|Parse\w*Example(V2)?|StringFormat",
    "it reads a table for the entries of a sparse tensor": r"SparseSegment\w+",
    "its draw cannot start at a later row": r"Stateless(Multinomial|Random\w+|\w*TruncatedNormal)",
    "no op in a graph has this type": r"LogicalXor|_EagerConst",
}


@pytest.mark.skipif(IS_V1, reason="its list is short")
def test_each_op_that_pfor_knows_has_a_rule_or_a_reason():
    known = set(pfor._pfor_converter_registry)
    assert len(known) > 200
    excused = re.compile("|".join(WITHOUT_A_RULE.values()))
    assert [kind for kind in sorted(known - set(rules.RULES)) if not excused.fullmatch(kind)] == []


def test_no_op_has_two_rules():
    tables = [getattr(module, "RULES", None) for module in vars(rules).values()]
    counts = collections.Counter(kind for t in tables if isinstance(t, Table) for kind in t)
    assert set(counts) == set(rules.RULES)
    assert [kind for kind, count in counts.items() if count > 1] == []
