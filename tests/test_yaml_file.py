import pytest

from utils.errors import UserError
from utils.yaml_file import MAX_BYTES, find_yaml, parse_yaml, read_yaml

CLEAN = "rate: 1e-3\ncount: 010\nnames: [no, 고양이]\n"


def read(tmp_path, content, **settings):
    (tmp_path / "file.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_yaml(tmp_path / "file.yaml", **settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_values_are_read_as_people_mean_them(tmp_path, encoding, newline):
    content = CLEAN.replace("\n", newline).encode(encoding)
    assert read(tmp_path, content) == {"rate": 0.001, "count": 10, "names": ["no", "고양이"]}


def test_as_text_converts_nothing(tmp_path):
    assert read(tmp_path, CLEAN, as_text=True)["count"] == "010"


def nested_aliases():
    return "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param("a: 1\na: 2", ":2: 'a' is given twice", id="repeated key"),
        pytest.param("a: !!python/name:os.getcwd", "only plain values", id="tag"),
        pytest.param("a:\N{NO-BREAK SPACE}1\nb: 2", "no-break spaces", id="pasted"),
        pytest.param(r'a: "C:\Users\me"', ":1: .*a backslash is an escape", id="Windows path"),
        pytest.param(r'a: "D:\data"', ":1: .*a backslash is an escape", id="unknown escape"),
        pytest.param(r'a: "\Uabcdef01"', "a backslash is an escape", id="no character"),
        pytest.param("- 1", "key: value", id="list"),
        pytest.param("a: [1", "file.yaml:1", id="unclosed"),
        pytest.param("a: é".encode("latin-1"), "Save it as UTF-8", id="latin-1"),
        pytest.param("a: &a [*a]", "names nothing", id="cycle"),
        pytest.param(nested_aliases(), "aliases expanded", id="aliases"),
        pytest.param("a: " + "[" * 100, "nested more than", id="depth"),
        pytest.param("#" * (MAX_BYTES + 1), "at most", id="size"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_users_file_comes_before_the_bundled_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert read_yaml(find_yaml("hyp.eiou.yaml", "hyp")) == {"iou_type": "eiou"}
    (tmp_path / "hyp.eiou.yaml").write_text("lr0: 0.5")
    assert read_yaml(find_yaml("hyp.eiou.yaml", "hyp")) == {"lr0": 0.5}


@pytest.mark.parametrize(
    ("text", "advice"), [("a:\n\t- 1", "Replace the tab"), ("```yaml\na: 1\n```", "Delete the lines")]
)
def test_what_pasting_adds_is_named(text, advice):
    with pytest.raises(UserError, match=advice):
        parse_yaml(text, "mine.yaml")
