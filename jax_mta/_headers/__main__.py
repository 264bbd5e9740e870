"""Rewrites ffi/rules. Run it as `python -m jax_mta._headers` in the root of the source tree."""

from pathlib import Path

from jax_mta._headers.files import files

if __name__ == "__main__":
    folder, texts = Path(__file__).parents[2] / "ffi" / "rules", files()
    for path in {*folder.iterdir(), *(folder / name for name in texts)}:
        if path.name not in texts:
            path.unlink()
        elif not path.exists() or path.read_text() != texts[path.name]:  # A change means a rebuild.
            path.write_text(texts[path.name])
            print("Wrote", path)
