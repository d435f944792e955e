"""What every layer needs: errors, validated settings, atomic files and progress."""
