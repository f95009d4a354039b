lamella_test(worker SOURCES confinement_test.cpp pace_test.cpp LINK lamella_worker_confinement)
