"""The `configs` command."""

from lightning_models.core import catalog


def run(name: str | None) -> None:
    if name is not None:
        print(catalog.recipe_path(name).read_text(encoding="utf-8"), end="")
        return
    names = catalog.recipe_names()
    for recipe in names:
        title = catalog.recipe_path(recipe).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{recipe:<{max(map(len, names))}}  {title}")
