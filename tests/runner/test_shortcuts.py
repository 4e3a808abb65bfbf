"""A lone node lists only its own relations, and still finds any other that it asks for."""

from tests.support.pods import Project

SEEN = "{{ adapter.get_relation(this.database, this.schema, 'other') is not none }}"
FILES = {
    "dbt_project.yml": "name: shop\nprofile: shop\n",
    "models/orders.sql": "{{ config(materialized='incremental', post_hook=\""
    f'insert into {{{{ this }}}} select 0, {SEEN}") }}}} select 1 as id, {{{{ is_incremental() }}}} as flag',
}


def test_a_node_sees_its_own_table_and_then_the_rest_of_its_schema(tmp_path, dbt, postgres):
    postgres.query("create schema analytics; create table analytics.other ()")
    postgres.query("create table analytics.orders (id int, flag bool)")
    run = Project(tmp_path, dbt).upload(FILES, postgres.output()).parse().run()
    run.start().expect_ok()
    run.task("orders.run").expect_ok()
    assert postgres.tables()["orders"] == [(0, True), (1, True)]
