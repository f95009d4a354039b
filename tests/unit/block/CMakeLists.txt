lamella_test(block
  SOURCES disk_test.cpp map_test.cpp model.cpp power_cut_test.cpp sim_machine.cpp simulation.cpp
          state_tree_test.cpp
  LINK lamella_block)
