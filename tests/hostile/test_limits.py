"""Every limit, in every format, from Python and from the command line."""

import pytest

import lazyckpt
from lazyckpt._cli.main import main
from tests.hostile.exercise import assemble, parts
from tests.samples.everything import samples

TOO_LOW = {"max_index_bytes": 8, "max_tensors": 0, "max_tensor_bytes": 1, "max_file_bytes": 8, "max_depth": 0}
CASES = [
    (name, field)
    for name in samples()
    for field in lazyckpt.Limits.__struct_fields__
    if not (name.startswith("torsh-binary") and field == "max_depth")  # which has nothing that can nest
]


@pytest.mark.parametrize(("name", "field"), CASES)
def test_each_limit_refuses_and_says_how_to_raise_it(name, field, tmp_path, capsys):
    original = parts(samples()[name])
    source = assemble(original, *next(iter(original.items())), tmp_path)
    if isinstance(source, bytes):
        (tmp_path / "model").write_bytes(source)
        source = tmp_path / "model"
    with pytest.raises(lazyckpt.LimitError, match=f"--limit {field}="):
        checkpoint = lazyckpt.open(source, limits=lazyckpt.Limits(**{field: TOO_LOW[field]}))
        dict(checkpoint.items())
    assert main(["ls", str(source), "--limit", f"{field}={TOO_LOW[field]}"]) == 2
    assert f"--limit {field}=" in capsys.readouterr().err
    assert main(["ls", str(source), "--limit", f"{field}=none"]) == 0
