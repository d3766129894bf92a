import math
import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from stepwell import MisconfigurationException
from stepwell.cli.train import config_text
from stepwell.loggers import (
    load_hparams_from_tags_csv,
    load_hparams_from_yaml,
    save_hparams_to_tags_csv,
    save_hparams_to_yaml,
)

CLEAN = {"lr": 0.001, "name": "café", "deep": True}


def read(reader, content):
    Path("file").write_bytes(content.encode() if isinstance(content, str) else content)
    return reader("file")


def test_a_table_keeps_types_and_holds_no_formula():
    texts = ["1", "True", "None", "", " a", "=1+1", "'=x", "a,b", "1,5", "a\r\nb", "1 # c", "nan", "value", "-x", "1-2"]
    values = [1, -1, 1.0, 1e-8, -math.inf, True, None, [1, "a", math.inf], (1,), {"a": {1: None}}, Path("a/b"), *texts]
    hparams = {"=key": 0, "key": "value", **{f"k{index}": value for index, value in enumerate(values)}}
    save_hparams_to_tags_csv("tags.csv", Namespace(**hparams))
    assert repr(load_hparams_from_tags_csv("tags.csv")) == repr(hparams)
    assert ",=" not in Path("tags.csv").read_text() and "\n=" not in Path("tags.csv").read_text()


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text() | st.text("01e.,-'\"=#()[] \u2212"))
def test_any_text_comes_back_from_both_formats(text):
    save_hparams_to_tags_csv("tags.csv", {"a": text})
    save_hparams_to_yaml("hparams.yaml", {"a": text})
    assert load_hparams_from_tags_csv("tags.csv") == load_hparams_from_yaml("hparams.yaml") == {"a": text}


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffkey,value\r\nlr,0.001\r\n\r\nname,café\r\n,\r\ndeep,True\r\n",
        "```\nkey,value,note\nlr,0.001,tuned\nname,café\ndeep,True,\n```\n",
        "sep=;\nKey;Value;\nlr;0,001;\nname;café;\ndeep;TRUE;",
        "My run\n\nvalue, key\n1E-03, lr\ncafé, name\ntrue, deep\n".encode("cp1252"),
        "key\tvalue\nlr\t0.001\nname\tcafé\ndeep\tTrue\n".encode("utf-16"),
    ],
)
def test_a_table_from_a_spreadsheet_reads_like_a_clean_one(content):
    assert read(load_hparams_from_tags_csv, content) == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr,1\n", "header"),
        ("key,value\nlr,0,1\n", "line 2.*Quote"),
        ("key;value\nsteps;1,000\n", "line 2.*'1,000'"),
        ("key,value\na,1\na,2\n", "line 3.*twice"),
        ('key,value\na,"1\n', "quotation"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(content, message):
    with pytest.raises(ValueError, match=message):
        read(load_hparams_from_tags_csv, content)


def test_edited_yaml_reads_like_clean_yaml():
    assert read(load_hparams_from_yaml, "\ufeff---\r\nlr: 1e-3\r\n\r\nname: café\r\ndeep: true\r\n") == CLEAN
    assert read(load_hparams_from_yaml, "# nothing\n") == {}
    lightning = "size: !!python/tuple [1, 2]\ndata: !!python/object/apply:pathlib.PosixPath [a, b]\n"
    assert read(load_hparams_from_yaml, lightning) == {"size": (1, 2), "data": Path("a/b")}


@pytest.mark.parametrize("content", ["a: !!python/object/apply:os.mkdir [ran]", "- 1", "a: 1\na: 2", "a: [1"])
def test_yaml_that_is_code_or_no_mapping_is_refused(content):
    with pytest.raises(ValueError, match="name: value"):
        read(load_hparams_from_yaml, content)
    assert os.listdir() == ["file"]


def test_a_call_in_a_table_is_only_text():
    assert read(load_hparams_from_tags_csv, "key,value\na,open('ran')\n") == {"a": "open('ran')"}


def test_written_yaml_is_plain():
    config = OmegaConf.create({"a": 1, "b": "${a}"})
    save_hparams_to_yaml("new/h.yaml", {"n": np.float32(0.5), "v": np.arange(2), "c": config, "s": Namespace(x=(1,))})
    expected = {"n": 0.5, "v": [0, 1], "c": {"a": 1, "b": 1}, "s": {"x": [1]}}
    assert yaml.safe_load(Path("new/h.yaml").read_text()) == expected


def test_yaml_has_the_numbers_of_a_config():
    text = "fold: 010\nratio: 1:3\nlr: 1e-3\nsteps: 1_000\nday: 2024-01-02\n"
    expected = {"fold": 10, "ratio": "1:3", "lr": 0.001, "steps": 1000, "day": "2024-01-02"}
    assert repr(read(load_hparams_from_yaml, text)) == repr(config_text.read_file("file")) == repr(expected)
    awkward = {"a": "09", "b": "010", "c": "1:3", 1: 1e-8, "1": 1e22}
    save_hparams_to_yaml("h.yaml", awkward)
    assert load_hparams_from_yaml("h.yaml") == yaml.safe_load(Path("h.yaml").read_text()) == awkward


def aliases(width, depth):
    return "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{','.join([f'*a{n}'] * width)}]\n" for n in range(depth))


@pytest.mark.parametrize(
    "content",
    [aliases(9, 10), aliases(1, 60), "a: &a [*a]", "a: " + "[" * 600 + "]" * 600, "a: " + "b" * 2**20],
    ids=["wide aliases", "deep aliases", "endless", "deep", "large"],
)
def test_yaml_has_the_limits_of_a_config(content):
    with pytest.raises(ValueError, match=r"100,000 values.*40 levels|over 1 MB"):
        read(load_hparams_from_yaml, content)
    with pytest.raises(MisconfigurationException, match=r"100,000 values.*40 levels|over 1 MB"):
        config_text.read_file("file")
