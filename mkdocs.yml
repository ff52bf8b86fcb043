site_name: Loom
strict: true
use_directory_urls: false # So that the site can be read from disk.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]

hooks: [tools/docs_site.py]
extra_css: [wide.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [tools/docs_site.py:HideInternals]
            filters: public
            group_by_category: false
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_if_no_docstring: true
            show_root_heading: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /source/

# tools/docs_site.py adds index.md, changelog.md, contributing.md and the section "API reference".
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Memory:
      - Choosing: choosing.md
      - memory.md
      - Messages: messages.md
      - summaries.md
      - meaning.md
      - files.md
      - Adapters: adapters.md
  - Agents and graphs:
      - models.md
      - tools.md
      - agents.md
      - code-action.md
      - graphs.md
      - persistence.md
      - editing.md
      - The store: store.md
      - serving.md
  - More:
      - The command: command.md
      - Coming from: coming-from.md
      - comparison.md
      - performance.md
      - architecture.md
      - Changelog: changelog.md
      - Contributing: contributing.md
