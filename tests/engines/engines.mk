test-node: $(call needed_by,engines,tools-engines tools-compose)
