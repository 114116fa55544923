import doctest
import inspect
import re

import pytest

from streamsvm import StreamSVC, StreamSVR, diagnostics, load, load_predictor

MEMBERS = {
    inspect.unwrap(member.fget if isinstance(member, property) else member)
    for estimator_class in (StreamSVC, StreamSVR)
    for name, member in inspect.getmembers(estimator_class)
    if not name.startswith("_")
}
PUBLIC_OBJECTS = [
    StreamSVC,
    StreamSVR,
    load,
    load_predictor,
    diagnostics.influence_bound,
    diagnostics.influence_function,
    diagnostics.maxbias_bound,
    diagnostics.tree_error_bound,
    *sorted((member for member in MEMBERS if member.__module__.startswith("streamsvm")), key=repr),
]


@pytest.mark.parametrize("public_object", PUBLIC_OBJECTS, ids=lambda public_object: public_object.__qualname__)
def test_docstring_lists_all_parameters_and_its_example_passes(public_object):
    docstring = inspect.getdoc(public_object)
    documented = set(re.findall(r"^(\w+) : ", docstring, re.MULTILINE))
    assert set(inspect.signature(public_object).parameters) - {"self"} <= documented
    example = doctest.DocTestParser().get_doctest(docstring, {}, public_object.__qualname__, None, 0)
    results = doctest.DocTestRunner().run(example)
    assert results.attempted > 0 and results.failed == 0
