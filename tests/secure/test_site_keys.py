"""A site's key file, and its public key as text."""

import pytest

from plait.errors import InputError
from plait.secure import format_public_key, load_key, load_or_create_key, parse_public_key


def test_a_key_is_created_once_and_only_its_owner_can_read_it(tmp_path):
    path = tmp_path / "site.key"
    created = format_public_key(load_or_create_key(path))
    assert path.stat().st_mode & 0o777 == 0o600
    assert format_public_key(load_or_create_key(path)) == created
    assert format_public_key(load_key(path)) == created
    assert list(tmp_path.iterdir()) == [path]


def test_a_parsed_public_key_verifies_the_keys_signatures(tmp_path):
    key = load_or_create_key(tmp_path / "site.key")
    text = format_public_key(key)
    public = parse_public_key(f" {text}\n")
    public.verify(key.sign(b"message"), b"message")
    assert format_public_key(public) == text


def test_a_file_that_is_not_a_key_is_refused_and_kept(tmp_path):
    (path := tmp_path / "notes").write_text("notes")
    with pytest.raises(InputError, match="not an Ed25519 private key"):
        load_or_create_key(path)
    assert path.read_text() == "notes"
    with pytest.raises(InputError, match="cannot read the key file"):
        load_key(tmp_path / "missing")
    with pytest.raises(InputError, match="cannot write the key file"):
        load_or_create_key(tmp_path / "missing" / "site.key")


@pytest.mark.parametrize("text", ["", "ab" * 32, "ed25519:" + "ab" * 31, "ed25519:" + "zz" * 32])
def test_other_text_is_not_a_public_key(text):
    with pytest.raises(InputError, match="64 hexadecimal digits"):
        parse_public_key(text)
