{% if execute %}{{ exceptions.raise_compiler_error('No such region.') }}{% endif %} select 1
