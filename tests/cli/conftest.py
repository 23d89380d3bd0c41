import json

import pytest

from lazyckpt._cli.main import main


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        if "--json" in arguments:
            return json.loads(printed.out)
        return printed.out or printed.err

    return run
