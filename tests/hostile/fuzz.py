"""Coverage-guided fuzzing of one format's parser, with atheris.

    python -m tests.hostile.fuzz FORMAT FOLDER -max_total_time=600

FORMAT may also be `deltas`. FOLDER keeps the inputs found, and any that fail. Options after it go to libFuzzer, and a
failing input's path in their place runs it again. An input's first byte picks a part of a sample, and the rest replaces
that part.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def write_seeds(root):
    """In a process of its own, so that the fuzzer need not hold torch."""
    import lazyckpt
    from tests.hostile.exercise import assemble, parts
    from tests.samples.deltas import delta_samples
    from tests.samples.everything import samples

    slots = {}
    with tempfile.TemporaryDirectory() as scratch:
        for sample in samples().values():
            original = parts(sample)
            format = lazyckpt.open(assemble(original, *next(iter(original.items())), scratch)).format
            slots.setdefault(format, []).extend((original, part) for part in original)
    slots["deltas"] = [(each, part) for each in map(parts, delta_samples().values()) for part in each]
    for format, each in slots.items():
        (corpus := Path(root) / format / "corpus").mkdir(parents=True, exist_ok=True)
        for n, (original, part) in enumerate(each[:256]):
            (corpus / f"seed-{n}").write_bytes(bytes([n]) + original[part])
        (corpus.parent / "samples.pickle").write_bytes(pickle.dumps(each))


def main(format, root, *options):
    import atheris

    folder = Path(root) / format
    if not folder.exists():
        program = "import sys; from tests.hostile.fuzz import write_seeds; write_seeds(sys.argv[1])"
        subprocess.run([sys.executable, "-c", program, root], check=True)
    slots = pickle.loads((folder / "samples.pickle").read_bytes())

    with atheris.instrument_imports(include=["lazyckpt"]), tempfile.TemporaryDirectory() as scratch:
        from tests.hostile.exercise import assemble, exercise

        def run(data):
            if data:
                exercise(assemble(*slots[data[0] % len(slots)], data[1:], scratch))

        for original, part in slots:  # imports the format, which must happen while imports are instrumented
            exercise(assemble(original, part, original[part], scratch))

    inputs = [] if any(not option.startswith("-") for option in options) else [str(folder / "corpus")]
    limits = ["-timeout=20", "-rss_limit_mb=1000", "-malloc_limit_mb=200", "-max_len=16384"]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        atheris.Setup([sys.argv[0], f"-artifact_prefix={folder}/", *limits, *options, *inputs], run)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
