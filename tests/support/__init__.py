"""What tests of several areas share. Test modules never import each other."""
