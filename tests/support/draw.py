"""Random dbt projects and selections, for property tests."""

import yaml

FOLDERS = ["", "staging", "staging/erp", "marts", "marts/orders", "orders"]
NAMES = ["orders", "shop", "marts", "users", "pay", "fin_a", "fin_b", "items", "x", "y", "z", "w"]
TAGS = ["finance", "fin", "daily", "x"]
PROFILE = {"shop": {"target": "dev", "outputs": {"dev": {"type": "duckdb", "path": ":memory:"}}}}


def project(rng):
    """The files of a project that parses. It need not build."""
    files = {
        "profiles.yml": PROFILE,
        "packages.yml": {"packages": [{"local": "pkg"}]},
        "dbt_project.yml": {
            "name": "shop",
            "profile": "shop",
            "models": {"shop": {"marts": {"+tags": ["daily"], "+meta": {"pii": True}}}},
        },
        "dbt_packages/pkg/dbt_project.yml": {"name": "pkg"},
        "dbt_packages/pkg/models/marts/orders.sql": "{{ config(alias='o') }} select 1 as id",
        "dbt_packages/pkg/models/lib/only.sql": "select * from {{ ref('pkg', 'orders') }}",
        "seeds/raw.csv": "id\n1\n",
        "models/blank.sql": "",
        "analyses/look.sql": "select * from {{ ref('raw') }}",
        "tests/alone.sql": "select 1 where false",
    }
    refs = ["ref('raw')", "source('erp', 'raw')", "source('erp', 'pay')", "ref('pkg', 'only')"]
    models, unit_tests = [], []

    def reads(most):
        parents = rng.sample(refs, rng.randint(1, most))
        return parents, " union all ".join(f"select id from {{{{ {each} }}}}" for each in parents)

    def column():
        tests = rng.sample(["unique", "not_null"], rng.randint(0, 2))
        if rng.random() < 0.4:
            config = {"severity": rng.choice(["warn", "error"]), "tags": rng.sample(TAGS, 1)}
            tests.append(
                {"relationships": {"to": rng.choice(refs), "field": "id", "config": config}}
            )
        return [{"name": "id", "data_tests": tests}]

    for name in rng.sample(NAMES, rng.randint(6, len(NAMES))):
        path, (parents, sql) = f"models/{rng.choice(FOLDERS)}/{name}", reads(3)
        config = {
            "materialized": rng.choice(["view", "view", "table", "ephemeral", "incremental"]),
            "tags": rng.sample(TAGS, rng.randint(0, 2)),
            "access": rng.choice(["protected", "protected", "public"]),
        }
        if config["materialized"] == "ephemeral":
            config["access"] = "protected"
        if rng.random() < 0.3:
            config["group"] = "money"
        model = {"name": name, "config": config}
        roll = rng.random()
        if roll < 0.2:
            model |= {"latest_version": 2, "versions": [{"v": 1}, {"v": 2}, {"v": 10}]}
            files |= {f"{path}_v{version}.sql": sql for version in (1, 2, 10)}
            refs += [f"ref('shop', '{name}')", f"ref('shop', '{name}', v=1)"]
        else:
            files[f"{path}.sql"] = sql
            if roll < 0.3:
                config["enabled"] = False
            else:
                refs.append(f"ref('shop', '{name}')")
            if roll > 0.7:
                given = [{"input": each, "rows": []} for each in parents]
                unit = {"name": f"unit_{name}", "model": name, "given": given}
                unit_tests.append({**unit, "expect": {"rows": []}, "config": {"tags": ["x"]}})
        models.append(model)
        if rng.random() < 0.15 and "snapshots/snap.sql" not in files:
            settings = "target_schema='s', unique_key='id', strategy='check', check_cols='all'"
            body = f"{{{{ config({settings}) }}}} {reads(2)[1]}"
            files["snapshots/snap.sql"] = f"{{% snapshot snap %}}{body}{{% endsnapshot %}}"
            refs.append("ref('snap')")
    for model in models:
        model["columns"] = column()
    for number in range(3):
        files[f"tests/check_{number}.sql"] = reads(3)[1]
    tables = [
        {"name": name, "columns": column(), "tags": rng.sample(TAGS, 1)} for name in ("raw", "pay")
    ]
    owner = {"name": "Finance"}
    files["models/sources.yml"] = {"sources": [{"name": "erp", "tables": tables}]}
    files["models/marts/schema.yml"] = {
        "models": models,
        "unit_tests": unit_tests,
        "groups": [{"name": "money", "owner": owner}],
        "exposures": [{"name": "board", "type": "ml", "owner": owner, "depends_on": reads(2)[0]}],
    }
    selectors = []
    for number in range(5):
        drawn = _definition(rng, 2, [each["name"] for each in selectors])
        if isinstance(drawn, dict) and "method" in drawn and rng.random() < 0.6:
            drawn = {"exclude": [_definition(rng, 1, [])], **drawn}
        selectors.append({"name": f"s{number}", "definition": drawn})
    selectors[0]["default"] = rng.random() < 0.5
    files["selectors.yml"] = {"selectors": selectors}
    return {
        path: text if isinstance(text, str) else yaml.safe_dump(text, sort_keys=False)
        for path, text in files.items()
    }


def selection(rng):
    def words():
        return [
            ",".join(_term(rng) for _ in range(rng.choice([1, 1, 2])))
            for _ in range(rng.randint(1, 3))
        ]

    roll = rng.random()
    options = {"selector": f"s{rng.randrange(5)}"} if roll < 0.15 else {}
    if roll > 0.22:
        options["select"] = words()
    if roll > 0.18 and rng.random() < 0.35:
        options["exclude"] = words()
    return {**options, "indirect_selection": _mode(rng)}


def _mode(rng):
    return rng.choice(["eager", "cautious", "buildable", "empty"])


def _method(rng):
    name, folder = rng.choice(NAMES), rng.choice(FOLDERS[1:])
    fqns = [name, name, name, f"shop.{folder.replace('/', '.')}", f"{name}.v2", f"{name}_v1"]
    fqns += [
        "fin*",
        "*",
        "pkg.marts.*",
        "shop.*.orders",
        "marts.*",
        "?",
        "pkg",
        "snap",
        "[xy]",
        "raw",
    ]
    choices = {
        "fqn": fqns,
        "tag": [*TAGS, "fin*"],
        "path": [
            f"models/{folder}",
            f"./models/{folder}/",
            "models/*",
            "models/**/o*.sql",
            "tests",
        ],
        "file": [f"{name}.sql", name, "schema.yml", "*.csv"],
        "source": ["erp", "erp.raw", "shop.erp.*", "*"],
        "package": ["pkg", "this", "s*"],
        "config.materialized": ["view", "table", "ephemeral", "seed", "test"],
        "config.severity": ["warn", "ERROR"],
        "config.meta.pii": ["true", "false"],
        "config.tags": TAGS,
        "resource_type": ["model", "test", "source", "seed", "unit_test", "exposure", "analysis"],
        "test_type": ["generic", "singular", "unit", "data"],
        "test_name": ["unique", "rel*", "unit_*"],
        "version": ["latest", "old", "prerelease", "none"],
        "group": ["money", "m*"],
        "access": ["public", "protected"],
        "exposure": ["board", "shop.*"],
        "unit_test": [f"unit_{name}", "*"],
    }
    choices["path"] += ["models/marts/schema.yml", "models/lib", f"models/{folder}/{name}.sql"]
    method = rng.choice(["fqn"] * 8 + ["path", "tag", *choices])
    return method, rng.choice(choices[method])


def _term(rng):
    method, value = _method(rng)
    implied = method == "fqn" or (method == "path" and "/" in value) or value.endswith(".sql")
    text = value if implied and rng.random() < 0.8 else f"{method}:{value}"
    if rng.random() < 0.1:
        return f"@{text}"
    return (
        rng.choice(["", "", "+", "1+", "2+", "0+"]) + text + rng.choice(["", "", "+", "+1", "+2"])
    )


def _definition(rng, depth, earlier):
    def several():
        return [_definition(rng, depth - 1, earlier) for _ in range(rng.randint(1, 3))]

    roll = rng.random()
    if depth and roll < 0.6:
        exclude = [{"exclude": several()}] if rng.random() < 0.4 else []
        return {rng.choice(["union", "union", "intersection"]): several() + exclude}
    if earlier and roll < 0.68:
        return {"method": "selector", "value": rng.choice(earlier)}
    if roll < 0.8:
        return _term(rng)
    method, value = _method(rng)
    if roll < 0.85:
        return {method: value}
    more = {"children": True, "parents": True, "indirect_selection": _mode(rng)}
    more |= {"parents_depth": rng.randint(0, 2), "children_depth": rng.randint(0, 2)}
    return {"method": method, "value": value, **dict(rng.sample(list(more.items()), 3))}
