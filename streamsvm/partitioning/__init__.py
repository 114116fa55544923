"""Growing partition trees and gathering each region's overlap rows."""
