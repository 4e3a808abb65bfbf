"""Which nodes share a pod. test_against_dbt.py shows that no packing makes a cycle."""

import pytest

from kubedbt_core.errors import KubedbtError


def members(found):
    return {key: {each.split(".")[2] for each in task.nodes} for key, task in found.items()}


def test_a_selector_packs_its_nodes_with_their_tests_in_order(tasks):
    found = tasks(select="+after_b", indirect_selection="cautious", pack=["+b"])
    pack, last = found.values()
    assert [each.split(".")[2] for each in pack.nodes] == ["a", "a_unique", "b", "b_in_a"]
    assert [pack.order[each] for each in pack.nodes[1:]] == [(each,) for each in pack.nodes[:-1]]
    assert (pack.kind, last.id, last.upstream) == ("pack", "after_b.run", (pack.id,))


def test_a_node_goes_into_the_first_pack_that_selects_it(tasks):
    found = tasks(select="+after_b", tests="none", pack=["tag:finance", "after_b tag:b"])
    assert list(members(found).values()) == [{"a"}, {"b"}, {"after_b"}]
    assert list(found)[1] == "pack-finance"


def test_auto_packs_cheap_nodes_by_folder_and_leaves_tables_alone(tasks):
    assert members(tasks(select="core", tests="none", pack="auto")) == {
        "pack-models-core": {"a", "b", "after_b"},
        "c.run": {"c"},
        "pack-models-core--3": {"after_both"},
    }


def test_a_nodes_auto_pack_depends_on_its_ancestors_alone(tasks):
    def task_of(**options):
        found = tasks(tests="none", sources="none", pack="auto", **options)
        return {node: task.id for task in found.values() for node in task.nodes}

    whole = task_of()
    for name in ("a", "after_b", "after_both"):
        assert task_of(select=f"+{name}").items() <= whole.items()
    # Named by its depth, and not by how many packs its folder has before it.
    assert task_of(select="c after_both")["model.shop.after_both"] == "pack-models-core--2"


def test_all_is_one_pod_but_for_own_settings_and_freshness(tasks):
    assert list(tasks(exclude="big", pack="all")) == ["all-nodes"]
    found = tasks(pack="all", sources="freshness")
    assert {key for key, task in found.items() if task.kind != "pack"} == {
        "big.run",
        "source--erp--feed.freshness",
    }


def test_a_node_that_another_task_depends_on_splits_its_pack(tasks):
    found = tasks(select="+after_b", tests="none", pack="all", unpacked=["model.shop.b"])
    assert members(found) == {"all-nodes": {"a"}, "b.run": {"b"}, "all-nodes--2": {"after_b"}}


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        ("a after_b", 'pack "a after_b" -> model.shop.b -> pack "a after_b"'),
        ("auto", 'pack takes "auto" alone'),
        ("tag:finanse", 'Did you mean "tag:finance"'),
    ],
)
def test_a_pack_that_is_a_cycle_or_empty_or_mixed_is_refused(tasks, pack, message):
    with pytest.raises(KubedbtError) as error:
        tasks(pack=[pack, "c"])
    assert message in str(error.value)
