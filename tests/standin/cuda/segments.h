#pragma once

#include <cstddef>

/// Memory that crosses processes, as System V segments that are marked for removal from birth. Like device
/// memory, and unlike a file, such a segment is named by a plain number, needs no help from its maker to be
/// mapped, and lasts exactly as long as some process maps it. Any thread may call these.
namespace standin {

/// Maps a new, zeroed segment at `address`, or anywhere if that is null, which it then sets. Gives its id.
int create_segment(void*& address, std::size_t size);
/// Gives null if the segment is gone.
void* map_segment(int id, void* address, std::size_t size);
/// How many mappings it has, in all processes.
std::size_t mappings_of(int id);

/// Counts a segment against a physical device for as long as it lasts, in all processes of this test.
void charge(int id, int physical_device);
std::size_t occupied(int physical_device);

}  // namespace standin
