from mortice_conformance.testing import conformance_tests

test_conformance = conformance_tests("plain")
